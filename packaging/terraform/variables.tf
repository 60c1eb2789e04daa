variable "device_id" {
  description = "The id in the device's certificate. It names the objects."
  type        = string

  validation {
    condition     = can(regex("^[A-Za-z0-9]([A-Za-z0-9_-]{0,61}[A-Za-z0-9])?$", var.device_id))
    error_message = "Use up to 63 letters, digits, - and _, with a letter or digit at each end."
  }
}

variable "url" {
  description = "The gateway, such as https://hub.example.com:8443."
  type        = string

  validation {
    condition     = can(regex("^https://[^/?#@[:space:]]+/?$", var.url))
    error_message = "Write it like https://hub.example.com:8443."
  }
}

variable "image" {
  description = "An image whose entrypoint is fleet-agent."
  type        = string
}

variable "pem" {
  description = "The text of the device's identity.pem. It goes into a Secret, and into Terraform's state."
  type        = string
  default     = null
  sensitive   = true
}

variable "existing_secret" {
  description = "A Secret that has the PEM already, under the key cloud-connect.pem. Then pem is needed only for waiting."
  type        = string
  default     = null
}

variable "targets" {
  description = "What operators may reach, such as { api = \"kubernetes.default:443\" }."
  type        = map(string)
  default     = {}
}

variable "namespace" {
  description = "A namespace that exists."
  type        = string
  default     = "default"
}

variable "image_pull_policy" {
  description = "IfNotPresent, Always or Never."
  type        = string
  default     = "IfNotPresent"
}

variable "log_level" {
  description = "The agent's RUST_LOG."
  type        = string
  default     = "info"
}

variable "tolerations" {
  description = "Taints that the Pod tolerates. One without a value tolerates any value, and one without a key any taint."
  type = list(object({
    key    = optional(string)
    value  = optional(string)
    effect = optional(string)
  }))
  default = []
}

variable "wait_connected" {
  description = "Finish only once the gateway has the tunnel. Needs sh and curl where Terraform runs."
  type        = bool
  default     = false
}

variable "wait_ready" {
  description = "Finish only once every target takes a connection, too."
  type        = bool
  default     = false
}

variable "wait_timeout_in_seconds" {
  description = "How long to wait before failing."
  type        = number
  default     = 600

  validation {
    condition     = var.wait_timeout_in_seconds >= 1 && floor(var.wait_timeout_in_seconds) == var.wait_timeout_in_seconds
    error_message = "Use a whole number, 1 or more."
  }
}

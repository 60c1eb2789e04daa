# The objects that `fleetctl render tunnel` prints. scripts/test-kubernetes.sh holds the two alike.

terraform {
  required_version = ">= 1.4"

  required_providers {
    kubernetes = {
      source  = "hashicorp/kubernetes"
      version = ">= 2.20"
    }
  }
}

locals {
  plain_name = "fleet-tunnel-${var.device_id}"
  name = can(regex("^[a-z0-9-]{1,63}$", local.plain_name)) ? local.plain_name : join("-", [
    substr(replace(lower(local.plain_name), "_", "-"), 0, 54),
    substr(sha256(var.device_id), 0, 8),
  ])
  labels = {
    "app.kubernetes.io/name"     = "fleet-tunnel"
    "app.kubernetes.io/instance" = var.device_id
  }
  url    = trimsuffix(var.url, "/")
  folder = "/run/secrets/fleet-agent"
  port   = 7777
  user   = 65532
  args = concat(
    ["-u", local.url, "-i", "${local.folder}/cloud-connect.pem"],
    flatten([for name, place in var.targets : ["--target", "${name}=${place}"]]),
    ["--debug-addr", ":${local.port}"],
  )
}

resource "kubernetes_secret_v1" "identity" {
  count = var.existing_secret == null ? 1 : 0

  metadata {
    name      = local.name
    namespace = var.namespace
    labels    = local.labels
  }
  data = { "cloud-connect.pem" = var.pem }

  lifecycle {
    precondition {
      condition     = var.pem != null
      error_message = "Give pem, or existing_secret."
    }
  }
}

resource "kubernetes_deployment_v1" "tunnel" {
  # The Pod is ready only while the gateway answers, and waiting for that is the caller's choice.
  wait_for_rollout = false

  metadata {
    name      = local.name
    namespace = var.namespace
    labels    = local.labels
  }

  spec {
    replicas = 1

    # A rolling update would run two Pods under one id.
    strategy {
      type = "Recreate"
    }

    selector {
      match_labels = local.labels
    }

    template {
      metadata {
        labels = local.labels
        annotations = {
          "prometheus.io/scrape" = "true"
          "prometheus.io/port"   = local.port
        }
      }

      spec {
        automount_service_account_token = false
        enable_service_links            = false

        security_context {
          run_as_non_root = true
          run_as_user     = local.user
          run_as_group    = local.user
          fs_group        = local.user

          seccomp_profile {
            type = "RuntimeDefault"
          }
        }

        dynamic "toleration" {
          for_each = var.tolerations

          content {
            key      = toleration.value.key
            operator = toleration.value.value == null ? "Exists" : "Equal"
            value    = toleration.value.value
            effect   = toleration.value.effect
          }
        }

        container {
          name              = "fleet-agent"
          image             = var.image
          image_pull_policy = var.image_pull_policy
          # Kubernetes would expand $(NAME).
          args = [for arg in local.args : replace(arg, "$", "$$")]

          env {
            name  = "RUST_LOG"
            value = replace(var.log_level, "$", "$$")
          }

          port {
            name           = "health"
            container_port = local.port
          }

          liveness_probe {
            period_seconds  = 10
            timeout_seconds = 5

            http_get {
              path = "/healthz"
              port = local.port
            }
          }

          readiness_probe {
            period_seconds  = 10
            timeout_seconds = 5

            http_get {
              path = "/readyz"
              port = local.port
            }
          }

          resources {
            requests = { cpu = "5m", memory = "16Mi" }
            limits   = { memory = "128Mi" }
          }

          security_context {
            allow_privilege_escalation = false
            read_only_root_filesystem  = true
            # The provider would send false, over the Pod's setting.
            run_as_non_root = true

            capabilities {
              drop = ["ALL"]
            }
          }

          volume_mount {
            name       = "secret"
            mount_path = local.folder
            read_only  = true
          }
        }

        volume {
          name = "secret"

          secret {
            secret_name  = coalesce(var.existing_secret, one(kubernetes_secret_v1.identity[*].metadata[0].name))
            default_mode = "0444"
          }
        }
      }
    }
  }
}

resource "terraform_data" "wait" {
  count = var.wait_connected || var.wait_ready ? 1 : 0

  triggers_replace = [var.wait_ready, local.args, var.image, kubernetes_deployment_v1.tunnel.metadata[0].uid]

  provisioner "local-exec" {
    command     = "${path.module}/wait.sh"
    interpreter = ["sh"]
    environment = {
      # Not a flag, which others could see. Unmarked, or Terraform would hide the reason for a failure.
      PEM     = nonsensitive(sensitive(var.pem))
      URL     = "${local.url}/statuscheck${var.wait_ready ? "" : "?connected"}"
      TIMEOUT = var.wait_timeout_in_seconds
    }
  }

  lifecycle {
    precondition {
      condition     = var.pem != null
      error_message = "Waiting asks the gateway as the device, so it needs pem."
    }
  }
}

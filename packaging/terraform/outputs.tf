output "name" {
  description = "The Deployment's name. What depends on this also waits for the tunnel."
  value       = kubernetes_deployment_v1.tunnel.metadata[0].name
  depends_on  = [terraform_data.wait]
}

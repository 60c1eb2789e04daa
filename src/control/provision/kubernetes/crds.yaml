apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: devices.fleet-agent.internal
spec:
  group: fleet-agent.internal
  # Like a Node.
  scope: Cluster
  names: {kind: Device, singular: device, plural: devices, categories: [fleet]}
  versions:
    - name: v1alpha1
      served: true
      storage: true
      additionalPrinterColumns:
        - {name: Status, type: string, jsonPath: .status.state}
        - {name: Health, type: string, jsonPath: .status.health}
        - {name: Running, type: string, jsonPath: .status.running}
        - {name: Agent, type: string, jsonPath: .status.agentVersion}
        - {name: Arch, type: string, jsonPath: .status.hardware.arch}
        - {name: Last seen, type: date, jsonPath: .status.lastSeen}
        - {name: Id, type: string, priority: 1, jsonPath: .spec.id}
        - {name: Address, type: string, priority: 1, jsonPath: ".status.hardware.addresses[0]"}
        - {name: OS, type: string, priority: 1, jsonPath: .status.hardware.os}
        - {name: Problem, type: string, priority: 1, jsonPath: '.status.conditions[?(@.type=="Ready")].message'}
      schema:
        openAPIV3Schema:
          description: A device as its heartbeats describe it. The controller undoes any edit but an annotation.
          type: object
          properties:
            spec:
              type: object
              properties:
                id: {type: string, description: The id that fleetctl knows it by.}
                fleet: {type: string}
            status:
              type: object
              properties:
                state: {type: string, description: "online, offline or stopped."}
                health: {type: string, description: The verdict that fleetctl and the hub give too.}
                drained: {type: boolean}
                paused: {type: boolean}
                agentVersion: {type: string}
                lastSeen: {type: string, description: Its last heartbeat. Absent while it is online.}
                running: {type: string, description: "The workloads that are up, of all that it has."}
                conditions:
                  description: Ready, and one for each kind of trouble.
                  type: array
                  items:
                    type: object
                    properties:
                      type: {type: string}
                      status: {type: string}
                      reason: {type: string}
                      message: {type: string}
                hardware:
                  type: object
                  properties:
                    hostname: {type: string}
                    os: {type: string}
                    kernel: {type: string}
                    arch: {type: string}
                    model: {type: string}
                    cpus: {type: string}
                    memory: {type: string}
                    disk: {type: string}
                    addresses: {type: array, items: {type: string}}
                workloads:
                  type: array
                  items:
                    type: object
                    properties:
                      name: {type: string}
                      state: {type: string}
                      verdict: {type: string}
                      spec: {type: string, description: The start of the hash of the spec that runs.}
                      ready: {type: string, description: "The containers that are up, of all that it has."}
                      message: {type: string}
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: fleetdeployments.fleet-agent.internal
spec:
  group: fleet-agent.internal
  scope: Namespaced
  names: {kind: FleetDeployment, singular: fleetdeployment, plural: fleetdeployments, shortNames: [fd], categories: [fleet]}
  versions:
    - name: v1alpha1
      served: true
      storage: true
      subresources: {status: {}}
      additionalPrinterColumns:
        - {name: Ready, type: string, jsonPath: '.status.conditions[?(@.type=="Ready")].status'}
        - {name: Reason, type: string, jsonPath: '.status.conditions[?(@.type=="Ready")].reason'}
        - {name: Devices, type: integer, jsonPath: .status.devices.selected}
        - {name: Up-to-date, type: integer, jsonPath: .status.devices.ready}
        - {name: Failed, type: integer, jsonPath: .status.devices.failed}
        - {name: Offline, type: integer, jsonPath: .status.devices.offline}
        - {name: Age, type: date, jsonPath: .metadata.creationTimestamp}
        - {name: Spec, type: string, priority: 1, jsonPath: .status.applied.spec}
        - {name: Message, type: string, priority: 1, jsonPath: '.status.conditions[?(@.type=="Ready")].message'}
      schema:
        openAPIV3Schema:
          description: Containers to run on the devices that it selects. Its name is the deployment's.
          type: object
          properties:
            spec:
              type: object
              properties:
                targetSelector:
                  description: Which devices run it. It must not be empty.
                  type: object
                  x-kubernetes-map-type: atomic
                  # A mistyped key that was dropped would select more devices.
                  x-kubernetes-preserve-unknown-fields: true
                  properties:
                    matchLabels: {type: object, additionalProperties: {type: string}}
                    matchExpressions:
                      type: array
                      items:
                        type: object
                        properties:
                          key: {type: string}
                          operator: {type: string, description: "In, NotIn, Exists or DoesNotExist."}
                          values: {type: array, items: {type: string}}
                allDevices: {type: boolean, description: "Run it on every device, in place of targetSelector."}
                manifest:
                  description: The keys of a manifest, without name and selector.
                  type: object
                  x-kubernetes-map-type: atomic
                  x-kubernetes-preserve-unknown-fields: true
                compose: {type: string, description: "The text of a Compose file, in place of manifest."}
                secrets:
                  description: Values for the secrets that the containers name, from Secrets in this namespace.
                  type: array
                  items:
                    type: object
                    required: [name, secretKeyRef]
                    properties:
                      name: {type: string}
                      secretKeyRef:
                        type: object
                        required: [name, key]
                        properties:
                          name: {type: string}
                          key: {type: string}
            status:
              type: object
              # Or a health check would pass a resource that no controller has seen.
              default: {observedGeneration: -1}
              properties:
                observedGeneration: {type: integer, format: int64}
                conditions:
                  description: Ready, Reconciling and Stalled. One of them is true.
                  type: array
                  x-kubernetes-list-type: map
                  x-kubernetes-list-map-keys: [type]
                  items:
                    type: object
                    required: [type, status]
                    properties:
                      type: {type: string}
                      status: {type: string}
                      reason: {type: string}
                      message: {type: string}
                      observedGeneration: {type: integer, format: int64}
                      lastTransitionTime: {type: string, format: date-time}
                devices:
                  type: object
                  properties:
                    selected: {type: integer, description: "The sum of the others."}
                    ready: {type: integer, description: "They run the current version, which has passed its probation."}
                    updating: {type: integer}
                    waiting: {type: integer, description: "For their wave, their update window, a lock or an uncordon, or on the version before a halt."}
                    failed: {type: integer}
                    offline: {type: integer}
                applied:
                  description: The last generation that went into the fleet's plan.
                  type: object
                  properties:
                    generation: {type: integer, format: int64}
                    spec: {type: string}
                    images: {type: object, additionalProperties: {type: string}}
                notes:
                  description: What will not work quite as its author may expect.
                  type: array
                  items: {type: string}

# Azure Compute's request limits: 80 operations in 15 policies, from Microsoft's "Compute throttling limits".
# A request draws on its subscription's bucket and, for most operations, on its resource's too. Extensions
# and run commands charge their parent. A PUT counts as a create, even for a resource that exists.
# HEAD counts as GET.
# Routes that are not listed pass freely. Azure counts per region: give each region its own namespace.
# The names VMGuestPatchOperations and UpdateVMScaleSetVM are Tidegate's; the others are Azure's.
#
# Try: curl -si -X POST 'http://127.0.0.1:10000/subscriptions/s1/resourceGroups/g1/providers/Microsoft.Compute/virtualMachines/vm1/restart?try=[1-13]'
namespace: azure-compute
dialects: [azure-compute]

limits:
  PutVMSubscriptionMaximum:
    label: Microsoft.Compute/PutVMSubscriptionMaximum
    key: ["path:sub"]
    bucket: {capacity: 1500, refill: 500, every: 1m, stepped: true}
  PutVMResource:
    label: Microsoft.Compute/PutVMResource
    key: ["path:sub", "path:group", "path:vm"]
    bucket: {capacity: 12, refill: 4, every: 1m, stepped: true}

  UpdateVMSubscriptionMaximum:
    label: Microsoft.Compute/UpdateVMSubscriptionMaximum
    key: ["path:sub"]
    bucket: {capacity: 1500, refill: 500, every: 1m, stepped: true}
  UpdateVMResource:
    label: Microsoft.Compute/UpdateVMResource
    key: ["path:sub", "path:group", "path:vm"]
    bucket: {capacity: 12, refill: 4, every: 1m, stepped: true}

  DeleteVMSubscriptionMaximum:
    label: Microsoft.Compute/DeleteVMSubscriptionMaximum
    key: ["path:sub"]
    bucket: {capacity: 1500, refill: 500, every: 1m, stepped: true}
  DeleteVMResource:
    label: Microsoft.Compute/DeleteVMResource
    key: ["path:sub", "path:group", "path:vm"]
    bucket: {capacity: 12, refill: 4, every: 1m, stepped: true}

  LowCostGetSubscriptionMaximum:
    label: Microsoft.Compute/LowCostGetSubscriptionMaximum
    key: ["path:sub"]
    bucket: {capacity: 24000, refill: 8000, every: 1m, stepped: true}
  LowCostGetResource:
    label: Microsoft.Compute/LowCostGetResource
    key: ["path:sub", "path:group", "path:vm"]
    bucket: {capacity: 36, refill: 12, every: 1m, stepped: true}

  HighCostGetSubscriptionMaximum:
    label: Microsoft.Compute/HighCostGetSubscriptionMaximum
    key: ["path:sub"]
    bucket: {capacity: 900, refill: 300, every: 1m, stepped: true}

  GetOperationSubscriptionMaximum:
    label: Microsoft.Compute/GetOperationSubscriptionMaximum
    key: ["path:sub"]
    bucket: {capacity: 15000, refill: 5000, every: 1m, stepped: true}
  GetOperationResource:
    label: Microsoft.Compute/GetOperationResource
    key: ["path:sub", "path:operation"]
    bucket: {capacity: 45, refill: 15, every: 1m, stepped: true}

  VMGuestPatchOperationsSubscriptionMaximum:
    label: Microsoft.Compute/VMGuestPatchOperationsSubscriptionMaximum
    key: ["path:sub"]
    bucket: {capacity: 600, refill: 200, every: 1m, stepped: true}
  VMGuestPatchOperationsResource:
    label: Microsoft.Compute/VMGuestPatchOperationsResource
    key: ["path:sub", "path:group", "path:vm"]
    bucket: {capacity: 6, refill: 2, every: 1m, stepped: true}

  CreateVMScaleSetSubscriptionMaximum:
    label: Microsoft.Compute/CreateVMScaleSetSubscriptionMaximum
    key: ["path:sub"]
    bucket: {capacity: 375, refill: 125, every: 1m, stepped: true}
  CreateVMScaleSetResource:
    label: Microsoft.Compute/CreateVMScaleSetResource
    key: ["path:sub", "path:group", "path:set"]
    bucket: {capacity: 12, refill: 4, every: 1m, stepped: true}

  VMScaleSetActionsSubscriptionMaximum:
    label: Microsoft.Compute/VMScaleSetActionsSubscriptionMaximum
    key: ["path:sub"]
    bucket: {capacity: 1500, refill: 500, every: 1m, stepped: true}
  VMScaleSetActionsResource:
    label: Microsoft.Compute/VMScaleSetActionsResource
    key: ["path:sub", "path:group", "path:set"]
    bucket: {capacity: 12, refill: 4, every: 1m, stepped: true}

  DeleteVMScaleSetSubscriptionMaximum:
    label: Microsoft.Compute/DeleteVMScaleSetSubscriptionMaximum
    key: ["path:sub"]
    bucket: {capacity: 525, refill: 175, every: 1m, stepped: true}
  DeleteVMScaleSetResource:
    label: Microsoft.Compute/DeleteVMScaleSetResource
    key: ["path:sub", "path:group", "path:set"]
    bucket: {capacity: 12, refill: 4, every: 1m, stepped: true}

  GetVMScaleSetSubscriptionMaximum:
    label: Microsoft.Compute/GetVMScaleSetSubscriptionMaximum
    key: ["path:sub"]
    bucket: {capacity: 2400, refill: 800, every: 1m, stepped: true}
  GetVMScaleSetResource:
    label: Microsoft.Compute/GetVMScaleSetResource
    key: ["path:sub", "path:group", "path:set"]
    bucket: {capacity: 36, refill: 12, every: 1m, stepped: true}

  HighCostGetVMScaleSetSubscriptionMaximum:
    label: Microsoft.Compute/HighCostGetVMScaleSetSubscriptionMaximum
    key: ["path:sub"]
    bucket: {capacity: 1080, refill: 360, every: 1m, stepped: true}
  HighCostGetVMScaleSetResource:
    label: Microsoft.Compute/HighCostGetVMScaleSetResource
    key: ["path:sub", "path:group", "path:set"]
    bucket: {capacity: 30, refill: 10, every: 1m, stepped: true}

  UpdateVMScaleSetVMSubscriptionMaximum:
    label: Microsoft.Compute/UpdateVMScaleSetVMSubscriptionMaximum
    key: ["path:sub"]
    bucket: {capacity: 1500, refill: 500, every: 1m, stepped: true}
  UpdateVMScaleSetVMResource:
    label: Microsoft.Compute/UpdateVMScaleSetVMResource
    key: ["path:sub", "path:group", "path:set", "path:instance"]
    bucket: {capacity: 12, refill: 4, every: 1m, stepped: true}

  DeleteVMScaleSetVMSubscriptionMaximum:
    label: Microsoft.Compute/DeleteVMScaleSetVMSubscriptionMaximum
    key: ["path:sub"]
    bucket: {capacity: 1500, refill: 500, every: 1m, stepped: true}
  DeleteVMScaleSetVMResource:
    label: Microsoft.Compute/DeleteVMScaleSetVMResource
    key: ["path:sub", "path:group", "path:set", "path:instance"]
    bucket: {capacity: 12, refill: 4, every: 1m, stepped: true}

  GetVMScaleSetVMSubscriptionMaximum:
    label: Microsoft.Compute/GetVMScaleSetVMSubscriptionMaximum
    key: ["path:sub"]
    bucket: {capacity: 6000, refill: 2000, every: 1m, stepped: true}
  GetVMScaleSetVMResource:
    label: Microsoft.Compute/GetVMScaleSetVMResource
    key: ["path:sub", "path:group", "path:set", "path:instance"]
    bucket: {capacity: 36, refill: 12, every: 1m, stepped: true}

rules:
  - name: PutVM
    limits: [PutVMSubscriptionMaximum, PutVMResource]
    match:
      - {method: PUT, path: "/subscriptions/{sub}/resourceGroups/{group}/providers/Microsoft.Compute/virtualMachines/{vm}"}

  - name: UpdateVM
    limits: [UpdateVMSubscriptionMaximum, UpdateVMResource]
    match:
      - {method: PATCH, path: "/subscriptions/{sub}/resourceGroups/{group}/providers/Microsoft.Compute/virtualMachines/{vm}"}
      - {method: POST, path: "/subscriptions/{sub}/resourceGroups/{group}/providers/Microsoft.Compute/virtualMachines/{vm}/reapply"}
      - {method: POST, path: "/subscriptions/{sub}/resourceGroups/{group}/providers/Microsoft.Compute/virtualMachines/{vm}/restart"}
      - {method: POST, path: "/subscriptions/{sub}/resourceGroups/{group}/providers/Microsoft.Compute/virtualMachines/{vm}/powerOff"}
      - {method: POST, path: "/subscriptions/{sub}/resourceGroups/{group}/providers/Microsoft.Compute/virtualMachines/{vm}/start"}
      - {method: POST, path: "/subscriptions/{sub}/resourceGroups/{group}/providers/Microsoft.Compute/virtualMachines/{vm}/generalize"}
      - {method: POST, path: "/subscriptions/{sub}/resourceGroups/{group}/providers/Microsoft.Compute/virtualMachines/{vm}/convertToManagedDisks"}
      - {method: POST, path: "/subscriptions/{sub}/resourceGroups/{group}/providers/Microsoft.Compute/virtualMachines/{vm}/redeploy"}
      - {method: POST, path: "/subscriptions/{sub}/resourceGroups/{group}/providers/Microsoft.Compute/virtualMachines/{vm}/performMaintenance"}
      - {method: POST, path: "/subscriptions/{sub}/resourceGroups/{group}/providers/Microsoft.Compute/virtualMachines/{vm}/capture"}
      - {method: POST, path: "/subscriptions/{sub}/resourceGroups/{group}/providers/Microsoft.Compute/virtualMachines/{vm}/runCommand"}
      - {method: PUT, path: "/subscriptions/{sub}/resourceGroups/{group}/providers/Microsoft.Compute/virtualMachines/{vm}/extensions/{extension}"}
      - {method: PATCH, path: "/subscriptions/{sub}/resourceGroups/{group}/providers/Microsoft.Compute/virtualMachines/{vm}/extensions/{extension}"}
      - {method: DELETE, path: "/subscriptions/{sub}/resourceGroups/{group}/providers/Microsoft.Compute/virtualMachines/{vm}/extensions/{extension}"}
      - {method: POST, path: "/subscriptions/{sub}/resourceGroups/{group}/providers/Microsoft.Compute/virtualMachines/{vm}/reimage"}
      - {method: PATCH, path: "/subscriptions/{sub}/resourceGroups/{group}/providers/Microsoft.Compute/virtualMachines/{vm}/runCommands/{command}"}
      - {method: DELETE, path: "/subscriptions/{sub}/resourceGroups/{group}/providers/Microsoft.Compute/virtualMachines/{vm}/runCommands/{command}"}
      - {method: PUT, path: "/subscriptions/{sub}/resourceGroups/{group}/providers/Microsoft.Compute/virtualMachines/{vm}/runCommands/{command}"}

  - name: DeleteVM
    limits: [DeleteVMSubscriptionMaximum, DeleteVMResource]
    match:
      - {method: DELETE, path: "/subscriptions/{sub}/resourceGroups/{group}/providers/Microsoft.Compute/virtualMachines/{vm}"}
      - {method: POST, path: "/subscriptions/{sub}/resourceGroups/{group}/providers/Microsoft.Compute/virtualMachines/{vm}/simulateEviction"}
      - {method: POST, path: "/subscriptions/{sub}/resourceGroups/{group}/providers/Microsoft.Compute/virtualMachines/{vm}/deallocate"}

  - name: LowCostGet
    limits: [LowCostGetSubscriptionMaximum, LowCostGetResource]
    match:
      - {method: [GET, HEAD], path: "/subscriptions/{sub}/resourceGroups/{group}/providers/Microsoft.Compute/virtualMachines/{vm}"}
      - {method: [GET, HEAD], path: "/subscriptions/{sub}/resourceGroups/{group}/providers/Microsoft.Compute/virtualMachines/{vm}/instanceView"}
      - {method: [GET, HEAD], path: "/subscriptions/{sub}/resourceGroups/{group}/providers/Microsoft.Compute/virtualMachines/{vm}/extensions/{extension}"}
      - {method: [GET, HEAD], path: "/subscriptions/{sub}/resourceGroups/{group}/providers/Microsoft.Compute/virtualMachines/{vm}/vmSizes"}
      - {method: POST, path: "/subscriptions/{sub}/resourceGroups/{group}/providers/Microsoft.Compute/virtualMachines/{vm}/retrieveBootDiagnosticsData"}
      - {method: [GET, HEAD], path: "/subscriptions/{sub}/resourceGroups/{group}/providers/Microsoft.Compute/virtualMachines/{vm}/runCommands/{command}"}
      - {method: [GET, HEAD], path: "/subscriptions/{sub}/resourceGroups/{group}/providers/Microsoft.Compute/virtualMachines/{vm}/runCommands"}

  - name: HighCostGet
    limits: [HighCostGetSubscriptionMaximum]
    match:
      - {method: [GET, HEAD], path: "/subscriptions/{sub}/resourceGroups/{group}/providers/Microsoft.Compute/virtualMachines"}
      - {method: [GET, HEAD], path: "/subscriptions/{sub}/providers/Microsoft.Compute/virtualMachines"}
      - {method: [GET, HEAD], path: "/subscriptions/{sub}/providers/Microsoft.Compute/locations/{location}/virtualMachines"}

  - name: GetOperation
    limits: [GetOperationSubscriptionMaximum, GetOperationResource]
    match:
      - {method: [GET, HEAD], path: "/subscriptions/{sub}/providers/Microsoft.Compute/locations/{location}/operations/{operation}"}

  - name: VMGuestPatchOperations
    limits: [VMGuestPatchOperationsSubscriptionMaximum, VMGuestPatchOperationsResource]
    match:
      - {method: POST, path: "/subscriptions/{sub}/resourceGroups/{group}/providers/Microsoft.Compute/virtualMachines/{vm}/assessPatches"}
      - {method: POST, path: "/subscriptions/{sub}/resourceGroups/{group}/providers/Microsoft.Compute/virtualMachines/{vm}/installPatches"}

  - name: CreateVMScaleSet
    limits: [CreateVMScaleSetSubscriptionMaximum, CreateVMScaleSetResource]
    match:
      - {method: PUT, path: "/subscriptions/{sub}/resourceGroups/{group}/providers/Microsoft.Compute/virtualMachineScaleSets/{set}"}

  - name: VMScaleSetActions
    limits: [VMScaleSetActionsSubscriptionMaximum, VMScaleSetActionsResource]
    match:
      - {method: PATCH, path: "/subscriptions/{sub}/resourceGroups/{group}/providers/Microsoft.Compute/virtualMachineScaleSets/{set}"}
      - {method: POST, path: "/subscriptions/{sub}/resourceGroups/{group}/providers/Microsoft.Compute/virtualMachineScaleSets/{set}/rollingUpgrades/cancel"}
      - {method: PUT, path: "/subscriptions/{sub}/resourceGroups/{group}/providers/Microsoft.Compute/virtualMachineScaleSets/{set}/extensions/{extension}"}
      - {method: PATCH, path: "/subscriptions/{sub}/resourceGroups/{group}/providers/Microsoft.Compute/virtualMachineScaleSets/{set}/extensions/{extension}"}
      - {method: DELETE, path: "/subscriptions/{sub}/resourceGroups/{group}/providers/Microsoft.Compute/virtualMachineScaleSets/{set}/extensions/{extension}"}
      - {method: POST, path: "/subscriptions/{sub}/resourceGroups/{group}/providers/Microsoft.Compute/virtualMachineScaleSets/{set}/forceRecoveryServiceFabricPlatformUpdateDomainWalk"}
      - {method: POST, path: "/subscriptions/{sub}/resourceGroups/{group}/providers/Microsoft.Compute/virtualMachineScaleSets/{set}/convertToSinglePlacementGroup"}
      - {method: POST, path: "/subscriptions/{sub}/resourceGroups/{group}/providers/Microsoft.Compute/virtualMachineScaleSets/{set}/setOrchestrationServiceState"}

  - name: VMScaleSetActions-subscription-only
    limits: [VMScaleSetActionsSubscriptionMaximum]
    match:
      - {method: POST, path: "/subscriptions/{sub}/resourceGroups/{group}/providers/Microsoft.Compute/virtualMachineScaleSets/{set}/start"}
      - {method: POST, path: "/subscriptions/{sub}/resourceGroups/{group}/providers/Microsoft.Compute/virtualMachineScaleSets/{set}/restart"}
      - {method: POST, path: "/subscriptions/{sub}/resourceGroups/{group}/providers/Microsoft.Compute/virtualMachineScaleSets/{set}/redeploy"}
      - {method: POST, path: "/subscriptions/{sub}/resourceGroups/{group}/providers/Microsoft.Compute/virtualMachineScaleSets/{set}/performMaintenance"}
      - {method: POST, path: "/subscriptions/{sub}/resourceGroups/{group}/providers/Microsoft.Compute/virtualMachineScaleSets/{set}/reimage"}
      - {method: POST, path: "/subscriptions/{sub}/resourceGroups/{group}/providers/Microsoft.Compute/virtualMachineScaleSets/{set}/reimageall"}

  - name: DeleteVMScaleSet
    limits: [DeleteVMScaleSetSubscriptionMaximum, DeleteVMScaleSetResource]
    match:
      - {method: DELETE, path: "/subscriptions/{sub}/resourceGroups/{group}/providers/Microsoft.Compute/virtualMachineScaleSets/{set}"}
      - {method: POST, path: "/subscriptions/{sub}/resourceGroups/{group}/providers/Microsoft.Compute/virtualMachineScaleSets/{set}/deallocate"}

  - name: DeleteVMScaleSet-subscription-only
    limits: [DeleteVMScaleSetSubscriptionMaximum]
    match:
      - {method: POST, path: "/subscriptions/{sub}/resourceGroups/{group}/providers/Microsoft.Compute/virtualMachineScaleSets/{set}/poweroff"}

  - name: GetVMScaleSet
    limits: [GetVMScaleSetSubscriptionMaximum, GetVMScaleSetResource]
    match:
      - {method: [GET, HEAD], path: "/subscriptions/{sub}/resourceGroups/{group}/providers/Microsoft.Compute/virtualMachineScaleSets/{set}"}
      - {method: [GET, HEAD], path: "/subscriptions/{sub}/resourceGroups/{group}/providers/Microsoft.Compute/virtualMachineScaleSets/{set}/skus"}
      - {method: [GET, HEAD], path: "/subscriptions/{sub}/resourceGroups/{group}/providers/Microsoft.Compute/virtualMachineScaleSets/{set}/rollingUpgrades/latest"}
      - {method: [GET, HEAD], path: "/subscriptions/{sub}/resourceGroups/{group}/providers/Microsoft.Compute/virtualMachineScaleSets/{set}/osUpgradeHistory"}

  - name: HighCostGetVMScaleSet
    limits: [HighCostGetVMScaleSetSubscriptionMaximum, HighCostGetVMScaleSetResource]
    match:
      - {method: [GET, HEAD], path: "/subscriptions/{sub}/resourceGroups/{group}/providers/Microsoft.Compute/virtualMachineScaleSets/{set}/instanceView"}

  - name: HighCostGetVMScaleSet-subscription-only
    limits: [HighCostGetVMScaleSetSubscriptionMaximum]
    match:
      - {method: [GET, HEAD], path: "/subscriptions/{sub}/resourceGroups/{group}/providers/Microsoft.Compute/virtualMachineScaleSets"}
      - {method: [GET, HEAD], path: "/subscriptions/{sub}/providers/Microsoft.Compute/virtualMachineScaleSets"}
      - {method: [GET, HEAD], path: "/subscriptions/{sub}/providers/Microsoft.Compute/locations/{location}/virtualMachineScaleSets"}

  - name: UpdateVMScaleSetVM
    limits: [UpdateVMScaleSetVMSubscriptionMaximum, UpdateVMScaleSetVMResource]
    match:
      - {method: POST, path: "/subscriptions/{sub}/resourceGroups/{group}/providers/Microsoft.Compute/virtualMachineScaleSets/{set}/virtualMachines/{instance}/start"}
      - {method: POST, path: "/subscriptions/{sub}/resourceGroups/{group}/providers/Microsoft.Compute/virtualMachineScaleSets/{set}/virtualMachines/{instance}/restart"}
      - {method: POST, path: "/subscriptions/{sub}/resourceGroups/{group}/providers/Microsoft.Compute/virtualMachineScaleSets/{set}/virtualMachines/{instance}/reimage"}
      - {method: POST, path: "/subscriptions/{sub}/resourceGroups/{group}/providers/Microsoft.Compute/virtualMachineScaleSets/{set}/virtualMachines/{instance}/reimageall"}
      - {method: PUT, path: "/subscriptions/{sub}/resourceGroups/{group}/providers/Microsoft.Compute/virtualMachineScaleSets/{set}/virtualMachines/{instance}"}
      - {method: POST, path: "/subscriptions/{sub}/resourceGroups/{group}/providers/Microsoft.Compute/virtualMachineScaleSets/{set}/virtualMachines/{instance}/simulateEviction"}
      - {method: PUT, path: "/subscriptions/{sub}/resourceGroups/{group}/providers/Microsoft.Compute/virtualMachineScaleSets/{set}/virtualMachines/{instance}/extensions/{extension}"}
      - {method: PUT, path: "/subscriptions/{sub}/resourceGroups/{group}/providers/Microsoft.Compute/virtualMachineScaleSets/{set}/virtualMachines/{instance}/runCommands/{command}"}
      - {method: PATCH, path: "/subscriptions/{sub}/resourceGroups/{group}/providers/Microsoft.Compute/virtualMachineScaleSets/{set}/virtualMachines/{instance}/runCommands/{command}"}

  - name: DeleteVMScaleSetVM
    limits: [DeleteVMScaleSetVMSubscriptionMaximum, DeleteVMScaleSetVMResource]
    match:
      - {method: DELETE, path: "/subscriptions/{sub}/resourceGroups/{group}/providers/Microsoft.Compute/virtualMachineScaleSets/{set}/virtualMachines/{instance}"}
      - {method: POST, path: "/subscriptions/{sub}/resourceGroups/{group}/providers/Microsoft.Compute/virtualMachineScaleSets/{set}/virtualMachines/{instance}/powerOff"}
      - {method: POST, path: "/subscriptions/{sub}/resourceGroups/{group}/providers/Microsoft.Compute/virtualMachineScaleSets/{set}/virtualMachines/{instance}/deallocate"}
      - {method: DELETE, path: "/subscriptions/{sub}/resourceGroups/{group}/providers/Microsoft.Compute/virtualMachineScaleSets/{set}/virtualMachines/{instance}/extensions/{extension}"}
      - {method: DELETE, path: "/subscriptions/{sub}/resourceGroups/{group}/providers/Microsoft.Compute/virtualMachineScaleSets/{set}/virtualMachines/{instance}/runCommands/{command}"}

  - name: GetVMScaleSetVM
    limits: [GetVMScaleSetVMSubscriptionMaximum, GetVMScaleSetVMResource]
    match:
      - {method: [GET, HEAD], path: "/subscriptions/{sub}/resourceGroups/{group}/providers/Microsoft.Compute/virtualMachineScaleSets/{set}/virtualMachines/{instance}"}
      - {method: [GET, HEAD], path: "/subscriptions/{sub}/resourceGroups/{group}/providers/Microsoft.Compute/virtualMachineScaleSets/{set}/virtualMachines/{instance}/instanceView"}
      - {method: [GET, HEAD], path: "/subscriptions/{sub}/resourceGroups/{group}/providers/Microsoft.Compute/virtualMachineScaleSets/{set}/virtualMachines/{instance}/extensions/{extension}"}
      - {method: [GET, HEAD], path: "/subscriptions/{sub}/resourceGroups/{group}/providers/Microsoft.Compute/virtualMachineScaleSets/{set}/virtualMachines/{instance}/runCommands/{command}"}
      - {method: POST, path: "/subscriptions/{sub}/resourceGroups/{group}/providers/Microsoft.Compute/virtualMachineScaleSets/{set}/virtualMachines/{instance}/retrieveBootDiagnosticsData"}

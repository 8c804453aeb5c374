# production-stack has no values for how a pod stops, so this patch sets that:
#   kubectl patch deployment vllm-stock-deployment-vllm --patch-file production-stack-drain.yaml
# A pod gets 35 s to leave DNS, the 60 s of --shutdown-timeout for its replies, and 15 s to exit.
spec:
  template:
    spec:
      terminationGracePeriodSeconds: 110
      containers:
        - name: vllm
          lifecycle:
            preStop: {sleep: {seconds: 35}}

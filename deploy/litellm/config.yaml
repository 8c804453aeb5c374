# LiteLLM in front of the gateway. It authenticates clients, and partywall_identity.py names each request's tenant.
model_list:
  - model_name: main
    litellm_params:
      model: openai/main  # After the slash: the name that the gateway offers.
      api_base: http://127.0.0.1:8400/v1
      api_key: unused
litellm_settings:
  callbacks: [partywall_identity.hook]
  # A cache here would be shared by all tenants, and a retry would be charged twice.
  cache: false
  num_retries: 0
router_settings:
  # One tenant's error would otherwise take the gateway out of service for every team.
  disable_cooldowns: true
general_settings:
  master_key: os.environ/LITELLM_MASTER_KEY

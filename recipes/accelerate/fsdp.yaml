# accelerate's settings for the 70b-fsdp recipe. Has been run: not on GPUs.
compute_environment: LOCAL_MACHINE
distributed_type: FSDP
num_machines: 1
num_processes: 8
use_cpu: false
mixed_precision: "no"  # the frozen weights are loaded in bf16 and the trained ones kept in fp32
fsdp_config:
  fsdp_version: 2
  fsdp_auto_wrap_policy: TRANSFORMER_BASED_WRAP
  fsdp_reshard_after_forward: true
  fsdp_cpu_ram_efficient_loading: true
  fsdp_offload_params: false
  fsdp_activation_checkpointing: false  # the recipe turns on transformers' own
  fsdp_state_dict_type: SHARDED_STATE_DICT

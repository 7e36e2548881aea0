# ScaleRL's published settings (Khatri et al., 2025), with a public 4B reasoning model, on eight 80 GB GPUs.
# Four learn while four sample. It has not been run on a GPU.
model: Qwen/Qwen3.5-4B
steps: 7400
tasks_per_step: 48
group_size: 16
algorithm:
  name: scalerl
  loss_settings: {clip_high_threshold: 5}
optimizer: {learning_rate: 5e-7, warmup_steps: 100, eps: 1e-15, weight_decay: 0.01}
env:
  id: toolgym/Math-v0
  kwargs: {data: POLARIS-Project/Polaris-Dataset-53K}
  max_thinking_tokens: 12288
  max_reply_tokens: 14336
eval:
  tasks: 1000
  samples: 16
  temperature: 1
  every: 100
  sets:
    aime24: {id: toolgym/AIME-v0}
checkpoint: {every: 100}
rollout: {staleness: 8, slots: 2048}
backend:
  name: fsdp
  kwargs: {device: cuda, ranks: 4, activation_checkpointing: true, float32_logits: true}
sampler:
  name: vllm
  replicas: 4
  gpus: [4, 5, 6, 7]
  sync: nccl
  args: {max_model_len: 16384}

# Fixing bugs in real repositories: all weights, on eight 80 GB GPUs.
# It serves generated projects until env.kwargs has `repo` or `data`.
# Four learn while four sample. It has not been run on a GPU, and its settings are a starting point.
model: Qwen/Qwen3.5-9B
template_kwargs: {enable_thinking: false}
steps: 200
tasks_per_step: 32
group_size: 8
optimizer: {learning_rate: 1e-6}
env:
  id: toolgym/Repo-v0
  kwargs: {max_tool_output: 8000}
  max_reply_tokens: 2048
  max_context_tokens: 32768
  max_turns: 50
  notice_at: 0.8
eval: {tasks: 128, every: 20}
checkpoint: {every: 20}
rollout: {staleness: 4, slots: 256}
algorithm: cispo  # it keeps the gradients of stale tokens
backend:
  name: fsdp
  kwargs: {device: cuda, ranks: 4, activation_checkpointing: true}
sampler:
  name: vllm
  replicas: 4
  gpus: [4, 5, 6, 7]
  sync: nccl
  args:
    max_model_len: 32768
    gpu_memory_utilization: 0.9  # the rest is for the weight transfer

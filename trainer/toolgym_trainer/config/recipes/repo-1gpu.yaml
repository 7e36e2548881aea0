# Fixing bugs in a repository: an adapter, on one 80 GB GPU.
# It serves generated projects until env.kwargs has `repo` or `data`.
# It has not been run on a GPU, and its settings are a starting point.
model: Qwen/Qwen3.5-4B
template_kwargs: {enable_thinking: false}
steps: 200
tasks_per_step: 8
group_size: 8
lora: {rank: 32}
optimizer: {learning_rate: 1e-5}
env:
  id: toolgym/Repo-v0
  kwargs: {max_tool_output: 4000}
  max_reply_tokens: 1024
  max_context_tokens: 16384
  max_turns: 30
  notice_at: 0.8
eval: {tasks: 64, every: 20}
backend:
  kwargs: {device: cuda, activation_checkpointing: true}

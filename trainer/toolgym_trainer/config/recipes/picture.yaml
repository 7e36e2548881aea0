# A small vision-language model learns to count the red circles among other shapes, on two CPU cores.
model: HuggingFaceTB/SmolVLM-256M-Instruct
image_kwargs: {do_image_splitting: false}  # one tile for a picture, and not 17
steps: 30
tasks_per_step: 8
# The model is sure of its wrong counts, so at the defaults most groups are tied.
group_size: 16
temperature: 1.4
optimizer:
  learning_rate: 1e-5
  schedule: linear
env:
  id: toolgym/Picture-v0
  kwargs: {level: 1}
  max_reply_tokens: 4
eval:
  tasks: 100

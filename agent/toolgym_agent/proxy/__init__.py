"""An OpenAI-compatible address for each episode of an existing agent."""

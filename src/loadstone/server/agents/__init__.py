"""What OpenAI's Responses API and Anthropic's Messages API have in common."""

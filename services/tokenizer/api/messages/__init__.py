"""The front door as Anthropic's Messages API."""

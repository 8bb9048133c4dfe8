"""A pretrained model behind OpenAI's API."""

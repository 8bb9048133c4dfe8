"""A pretrained model behind OpenAI's API, through the `openai` package."""

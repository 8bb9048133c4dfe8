"""`burnish.models`: loading and saving pretrained models, and generating text."""

"""`burnish.linalg` and `burnish.fft`, beyond their rows in the op table."""

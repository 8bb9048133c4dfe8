"""What every part uses: checks of arguments, device contexts, extras, locks and hints."""

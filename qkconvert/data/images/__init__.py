"""Images for the fit and the self-check of a vision-language model."""

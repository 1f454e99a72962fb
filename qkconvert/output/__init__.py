"""Everything that is written or shown: the staged folder, its card, the page and the terminal."""

"""From source ids to translated ids: the search, its cache, and the two engines that it drives."""

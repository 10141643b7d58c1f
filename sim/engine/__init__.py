"""Two engines that give the same records, and what they share."""

"""What several papers use. No paper imports another's insides."""

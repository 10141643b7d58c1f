"""The `frontier` study: tokens a second a GPU, against tokens a second a user."""

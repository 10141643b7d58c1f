"""The report's page, and the plots that every sweep gets."""

"""The product's own studies of LLM serving: simulate, plan, calibrate, and check the accuracy."""

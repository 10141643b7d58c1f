"""The `batching-paper` study: do the paper's findings reproduce?"""

"""The 4-bit formats as data, and the transforms and layouts that go with them."""

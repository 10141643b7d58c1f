from .validation import Validation as Validation, validate as validate

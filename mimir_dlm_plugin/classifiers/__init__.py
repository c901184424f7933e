"""The classifiers of learned attacks: fitting, cross-validation and storage."""

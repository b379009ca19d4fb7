"""The frozen networks that `fit` guards, each brought to one form: a trunk."""

"""`cula same`: does a target do what it did before an edit?"""

"""`cula same`: is the machine code what it was before an edit?"""

"""The one analyser under lint and migrate: scopes, what a name stands for, and what a string comes to."""

"""Who calls, what each caller may use, and what each has used."""

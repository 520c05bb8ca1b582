"""Who is in the cohort, and what each member holds."""

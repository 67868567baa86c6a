"""The MAX78000 and MAX78002: their limits, and the descriptions that their code generator reads."""

"""Workers on other machines, as Ray actors."""

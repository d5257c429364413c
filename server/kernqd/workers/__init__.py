"""The processes that own device contexts, one for each user and device."""

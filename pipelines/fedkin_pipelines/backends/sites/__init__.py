"""The backend of a study on real sites, whose rows never reach the driver."""

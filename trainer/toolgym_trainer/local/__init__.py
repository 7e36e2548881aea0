"""The backend that trains and samples in this process, on one device."""

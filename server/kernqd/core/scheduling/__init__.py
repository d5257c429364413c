"""Who gets the device and its memory, and in what slices. Pure: time is passed in."""

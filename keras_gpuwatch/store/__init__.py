"""Run folders, event files, and finding and opening reports and captures."""

"""Where records come from: files, folders, data frames and lists."""

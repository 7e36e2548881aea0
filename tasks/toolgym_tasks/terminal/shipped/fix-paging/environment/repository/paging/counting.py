def page_count(total, size):
    return round(total / size)

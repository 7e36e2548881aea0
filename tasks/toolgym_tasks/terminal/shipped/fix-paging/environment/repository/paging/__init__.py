from paging.counting import page_count


def pages(items, size):
    return [items[page * size : (page + 1) * size] for page in range(page_count(len(items), size))]

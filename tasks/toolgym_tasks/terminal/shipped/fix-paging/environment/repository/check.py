from paging import pages

print(pages(list("abcdefg"), 3), "should end with ['g']")

from blockdraft.text.documents import find_marks

__all__ = ["find_marks"]

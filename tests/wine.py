import os


def wine_variables():
    return {
        "WINEPREFIX": f"{os.environ['FITCHECK_CACHE']}-wine",
        "WINEDEBUG": "-all",
        "WINEDLLOVERRIDES": "mscoree,mshtml,winemenubuilder.exe=",  # which it would download
    }

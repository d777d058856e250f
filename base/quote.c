#include "base/quote.h"

#include "base/text.h"

const char *xpd_quote(const char *text, char *quoted, size_t bytes)
{
    size_t length = 0;
    quoted[length++] = '"';
    for (; *text && length + 4 <= bytes; text++) {
        if (*text == '"' || *text == '\\')
            quoted[length++] = '\\';
        quoted[length++] = *text;
    }
    quoted[length++] = '"';
    quoted[length] = '\0';
    xpd_make_printable(quoted); /* So that neither format needs any other escape. */
    return quoted;
}

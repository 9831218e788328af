"""Markdown, and the HTML that shows it, less the spans and attributes that only the page needs."""

DRAWN = {
    "# One\n### Three *too*\n#no": "<h3>One</h3><h5>Three <em>too</em></h5><p>#no</p>",
    "a\r\nb\r\n\r\n---\nc": "<p>a\nb</p><hr><p>c</p>",
    "**a *b*** *c **d** e* ***f*** ~~g~~ __h__": (
        "<p><strong>a <em>b</em></strong> <em>c <strong>d</strong> e</em> <em><strong>f</strong></em> <del>g</del> "
        "<strong>h</strong></p>"
    ),
    "**Note:** **(a)**, **`b`** and **注意：**这": (
        "<p><strong>Note:</strong> <strong>(a)</strong>, <strong><code>b</code></strong> "
        "and <strong>注意：</strong>这</p>"
    ),
    r"snake_case_name, 2*3*4, a * b, \*c\*, **open": "<p>snake_case_name, 2*3*4, a * b, *c*, **open</p>",
    "`*a*` `` b`c `` `d": "<p><code>*a*</code> <code>b`c</code> `d</p>",
    "- a\n    - b\n    - c\n- d\n\ne": "<ul><li><p>a</p><ul><li><p>b</p></li><li><p>c</p></li></ul></li>"
    "<li><p>d</p></li></ul><p>e</p>",
    "  3. a\n\n  4. b": '<ol start="3"><li><p>a</p></li><li><p>b</p></li></ol>',
    "1. a\n   ```\n   if b:\n     c\n   ```\n2. d": '<ol start="1"><li><p>a</p><pre><code>if b:\n  c</code></pre></li>'
    "<li><p>d</p></li></ol>",
    "````md\n\n```\n# a\n````\nb": "<pre><code>\n```\n# a</code></pre><p>b</p>",
    "> a\n> > b\n\nc": "<blockquote><p>a</p><blockquote><p>b</p></blockquote></blockquote><p>c</p>",
    "a\n| b | c |\n|---|--:|\n| d\\|e | *f* |\ng": "<p>a</p><table><thead><tr><th>b</th><th>c</th></tr></thead>"
    "<tbody><tr><td>d|e</td><td><em>f</em></td></tr></tbody></table><p>g</p>",
    "[*a*](http://127.0.0.1/b_(c)) (http://127.0.0.1/d_e).": '<p><a href="http://127.0.0.1/b_(c)"><em>a</em></a> '
    '(<a href="http://127.0.0.1/d_e">http://127.0.0.1/d_e</a>).</p>',
    "![a](http://127.0.0.1/b.png)": '<p><a href="http://127.0.0.1/b.png">a</a></p>',
    '[a](http://127.0.0.1/"onclick="b)': '<p><a href="http://127.0.0.1/%22onclick=%22b">a</a></p>',
}

STAYS_TEXT = [
    "<script>document.title = 1</script> <img src=x onerror=alert(1)> &lt;",
    "[a](javascript:alert(1)) [b](JaVaScRiPt:alert(1)) [c](\x01javascript:alert(1))",
    "[a](data:text/html,b) [c](/v1/models) [d](file:///e) <javascript:alert(1)>",
]

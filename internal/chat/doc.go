// Package chat renders a Hugging Face chat template as transformers does, and finds the assistant's text.
//
// The library ardanlabs/jinja runs the template, but not as it is written. The library's rules for
// whitespace, precedence, operators and filters are close to Python's without being Python's, and where
// Python raises an error it often goes on. So [Parse] rewrites the source into the part of the language
// that the library gets right: variables, conditions, loops, macros and calls. Everything else becomes a
// call of a function in this package. For example, {{ 'Q: ' + m.content|trim }} becomes
//
//	{% set _ = write(binary('+', 'Q: ', filter('trim', none, attribute(v_m, 'content')))) %}
//
// Those functions do what Python does or fail, and they count the steps and bytes that a render uses.
// They also record which message each byte of a string came from, which is how [Template.AssistantSpans]
// and [Template.RenderProtected] tell a message's text from the template's without searching for it.
package chat

"""A Griffe extension that gives the reference page the signatures that `with_settings` makes."""

import inspect

import griffe


class GeneratedSignatures(griffe.Extension):
    def on_function_instance(self, *, func, **_):
        if not any(x.callable_path.endswith(".with_settings") for x in func.decorators):
            return
        function = griffe.dynamic_import(func.path)
        func.overloads = None
        func.docstring.value = function.__doc__
        func.parameters = griffe.Parameters(
            *(
                griffe.Parameter(
                    parameter.name,
                    kind=griffe.ParameterKind[parameter.kind.name.lower()],
                    default=None
                    if parameter.default is parameter.empty
                    else repr(parameter.default),
                )
                for parameter in inspect.signature(function).parameters.values()
            )
        )

// For test/tools/lint.  TypeScript has the rules that use its types too.

const js = require('@eslint/js');
const globals = require('globals');
const typescript = require('typescript-eslint');

module.exports = typescript.config(
  js.configs.recommended,
  { languageOptions: { globals: globals.node } },
  { files: ['**/*.js'], languageOptions: { sourceType: 'commonjs' } },
  {
    files: ['**/*.ts'],
    extends: typescript.configs.strictTypeChecked,
    languageOptions: { parserOptions: { projectService: true } },
  },
);

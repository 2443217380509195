import hooks from 'eslint-plugin-react-hooks';
import typescript from 'typescript-eslint';

export default typescript.config(
  typescript.configs.recommendedTypeChecked,
  hooks.configs['recommended-latest'],
  {
    languageOptions: { parserOptions: { projectService: true } },
    // Lumino's signals take a method and its object as two arguments.
    rules: { '@typescript-eslint/unbound-method': 'off' }
  }
);
